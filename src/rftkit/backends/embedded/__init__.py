"""An ART backend that samples and learns on this machine, with torch and transformers."""
