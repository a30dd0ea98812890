"""The scoreboard's tracks. Each has `task`, `Judge`, `BUILT_IN` and its scores' `MEANINGS`."""
