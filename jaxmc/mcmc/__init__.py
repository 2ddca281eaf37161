"""`sample`, its stages, and the two drivers that run them. Start reading at sample.py."""
