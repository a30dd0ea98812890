"""mwi's large models. It has no code: `mwi.load` finds each folder in `models` by its name."""
