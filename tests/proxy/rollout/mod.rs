//! Canaries, and the commands of an operator.
