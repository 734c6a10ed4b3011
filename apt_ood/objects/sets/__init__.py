"""Photos with boxes, as annotation tools export them."""
