"""The nodes of a rental: their addresses, their agents, and the files that go to them."""
