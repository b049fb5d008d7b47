"""Says what is wrong with a run: `evidence` reads it, `rules` judge it, and `diagnosis` gathers what they find."""
