"""A system's equations: read from SBML, held as a program, and compiled."""
