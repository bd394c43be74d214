"""The ways to run one model call in less memory."""
