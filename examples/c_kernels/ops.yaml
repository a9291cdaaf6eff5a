- func: audio::peak(Tensor self) -> (Tensor level, Tensor position)
  doc: The largest magnitude in each row of a float32 matrix, and where it is.
  dispatch:
    Meta: shape_rules.peak

- func: audio::smooth_(Tensor(a!) self, float weight=0.5) -> Tensor(a!)
  doc: An exponential moving average along each row, in place.
  variants: function, method
