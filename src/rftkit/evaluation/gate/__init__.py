"""The gate: may the tuned model replace the one in production?"""
