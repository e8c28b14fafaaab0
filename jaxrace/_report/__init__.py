"""What leaves Python: the HTML report, and tables for papers."""
