"""The loop and its parts. Start with loop.py."""
