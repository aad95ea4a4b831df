//! Whole queue pairs, talking to each other in one process.
