"""The metrics: formulas over statistics, their averages, and the parser of their names."""
