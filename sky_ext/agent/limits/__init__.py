"""Limits: what ends the bill of an idle or overspent node while the laptop is closed."""
