TOOL = "trtbisect"
VERSION = "0.2.0"
