"""Matrix products, and the parts that convolutions and attention share with them."""
