// The epilogues of the int8 GEMMs. The kernel owns the tiles and the stores; a visitor turns each exact sum into a float32.
//
// A visitor has a Params struct, a constructor (params, batch, first of four columns, N), a static
// read_row(params, batch, row), and visit(sum, what read_row gave, which of the four columns).
#pragma once
#include "elements.cuh"

using Out = CFG_OUT;

// What both visitors read: a scale for each row and each column, and perhaps a bias for each column.
struct RowAndColumnScales {
  template <class T>
  struct Vector {
    const T* base;
    i64 batch, step;  // strides, in elements
    // Not __ldg: that promises memory which no one writes, so the load could move above `await_earlier_launch`.
    INLINE T at(int b, int i) const { return base[b * batch + i * step]; }
  };
  struct Params {
    Vector<float> row_scale, column_scale;
    Vector<Out::Bits> bias;
  };

  float column_scale[4], bias[4];

  INLINE RowAndColumnScales(const Params& params, int batch, int first, int n) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = min(first + i, n - 1);
      column_scale[i] = params.column_scale.at(batch, column);
      // Adding -0 changes nothing, not even the sign of a zero.
      bias[i] = params.bias.base ? Out::widen(params.bias.at(batch, column)) : -0.0f;
    }
  }

  static INLINE float read_row(const Params& params, int batch, int row) { return params.row_scale.at(batch, row); }
};

// SGLang's order up to Ada: the scales meet first, and the bias is not fused.
struct ScalesFirst : RowAndColumnScales {
  using RowAndColumnScales::RowAndColumnScales;
  INLINE float visit(int sum, float row_scale, int i) const {
    return add_ftz(mul_ftz(__int2float_rn(sum), mul_ftz(column_scale[i], row_scale)), bias[i]);
  }
};

// SGLang's order on Hopper: the column's scale, then the row's, fused with the bias.
struct ColumnThenRow : RowAndColumnScales {
  using RowAndColumnScales::RowAndColumnScales;
  INLINE float visit(int sum, float row_scale, int i) const {
    return fma_ftz(row_scale, mul_ftz(column_scale[i], __int2float_rn(sum)), bias[i]);
  }
};
