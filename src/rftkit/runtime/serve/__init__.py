"""`rftkit serve`, which runs the gateway's APIs with no trainer."""
