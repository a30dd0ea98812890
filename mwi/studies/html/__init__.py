"""The templates of the reports, and what fills them in."""
