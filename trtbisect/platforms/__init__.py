"""What is known about TensorRT, JetPack and the Jetson boards."""
