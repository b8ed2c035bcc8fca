"""Reading what stock Orbax wrote."""
