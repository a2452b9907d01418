"""The manual, the layout, installs, upgrades, and the test harness itself."""
