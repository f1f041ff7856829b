"""The trainer behind the command line: data, models, the loop and the run folder."""
