"""Text classifiers, their data, and the word vectors that say what a synonym is."""
