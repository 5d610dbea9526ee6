//! Transports, which move tensors between ranks, and the control channel beside them.
