"""All that differs between kinds of model. Nothing outside this package asks for a class."""
