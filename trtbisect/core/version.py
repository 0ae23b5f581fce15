TOOL = "trtbisect"
VERSION = "0.3.0"
