"""Files that released versions stored, and the tests that open them. See README.md."""
