"""Commands, arguments and the display of errors."""
