"""For one scanner: fit, learn, predict and judge, on radiographs in memory."""
