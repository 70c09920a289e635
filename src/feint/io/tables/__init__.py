"""Tables of features, and the estimators that take them."""
