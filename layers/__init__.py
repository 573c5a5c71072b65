"""The layers. Each is written once against the primitives, and knows no device."""
