"""`like` and `map`: an export that LeRobot can merge with a data set of the user's own."""
