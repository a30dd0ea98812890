"""No-limit hold'em, played by a known policy and seen from one seat."""
