"""What the loop needs to know about a kind of problem."""
