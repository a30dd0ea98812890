"""The studies and the report that suit any world."""
