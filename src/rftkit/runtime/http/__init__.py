"""The runtime on the network: its socket, its routes, who may call them, and its replies."""
