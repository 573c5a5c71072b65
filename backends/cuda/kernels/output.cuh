// The target of a product, as (groups, lines, columns). Each row of the product goes to one line.
template <class T, int CAPACITY>
struct Output {
  T* data;
  int group_stride;
  int line_stride;
  int columns;
  IndexSpace<CAPACITY> rows;
  int first_line;
  Strides<CAPACITY> line_steps;

  INLINE int line(int row) const { return first_line + line_steps.offset(rows.coordinates(row)); }
  INLINE int channel(int group, int column) const { return group * columns + column; }
  INLINE T* address(int group, int line, int column) const {
    return data + (group * group_stride + line * line_stride + column);
  }
};
