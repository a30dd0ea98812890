"""Reading Othello games from the files that people keep them in."""
