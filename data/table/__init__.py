"""Wide tables: a row of many columns and a label, with no history."""
