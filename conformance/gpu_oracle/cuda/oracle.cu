// The oracle's instructions on CUDA cores. The tensor-core step is done in integers.
//
// This file judges the kernels of device/, so it includes nothing and uses no matrix instruction.

constexpr int THREADS = 256;
constexpr int TILE = 64;  // a block makes TILE × TILE outputs, and a thread OWN × OWN of them
constexpr int OWN = 4;
constexpr int SLAB = 32;  // so much of K is unpacked at a time; every step's length divides it
constexpr int POINT = 15;  // fraction bits of an unpacked significand: a product of two fills 32 bits
constexpr unsigned NAN_BITS = 0x7fffffff, INFINITY_BITS = 0x7f800000;
// These stand for exponents. They are so low that such an operand neither leads a step nor adds to its sum.
constexpr int IS_ZERO = -1000, IS_INFINITE = -1001, IS_NAN = -1002;

struct Matrix {
    char* data;
    long long row_bytes, column_bytes;

    template <class T>
    __device__ T& at(long long row, long long column) const {
        return *reinterpret_cast<T*>(data + row * row_bytes + column * column_bytes);
    }
};

struct Format {
    int bytes, ignored_bits, exponent_bits, fraction_bits, min_exponent;
    unsigned largest_code, infinity_code, nan_code;
};

struct Core {
    int products, aligned_bits, kept_bits, floor_exponent;
    int min_exponent, max_exponent, to_nearest;  // of the accumulator
};

struct Operand {
    int significand, exponent;
};

struct alignas(16) Own {
    int of[OWN];
};

// The spare group spreads the stores of one row over the banks.
struct Slab {
    Own significands[SLAB][TILE / OWN + 1], exponents[SLAB][TILE / OWN + 1];
};

#define FOR_OWN(i, j) \
    _Pragma("unroll") for (int i = 0; i < OWN; ++i) _Pragma("unroll") for (int j = 0; j < OWN; ++j)

struct Place {
    int first_row, first_column, row_group, column_group;

    __device__ explicit Place(int n) {
        const unsigned across = (n + TILE - 1) / TILE;
        first_row = blockIdx.x / across * TILE, first_column = blockIdx.x % across * TILE;
        row_group = threadIdx.x / (TILE / OWN), column_group = threadIdx.x % (TILE / OWN);
    }
    __device__ int row(int i) const { return first_row + OWN * row_group + i; }
    __device__ int column(int j) const { return first_column + OWN * column_group + j; }
};

__device__ bool is_finite(float x) { return fabsf(x) < __uint_as_float(INFINITY_BITS); }
__device__ float with_one_nan(float x) { return x != x ? __uint_as_float(NAN_BITS) : x; }
__device__ float power_of_two(int exponent) { return __uint_as_float(unsigned(exponent + 127) << 23); }
__device__ unsigned shifted_down(unsigned x, int count) { return __funnelshift_rc(x, 0, count); }
__device__ int sign_of(int x) { return x >> 31 | 1; }

// x / 2^count, to nearest with ties to even. The count is from 1 to 62.
__device__ unsigned long long nearest(unsigned long long x, int count) {
    return (x + (1ull << (count - 1)) - 1 + (x >> count & 1)) >> count;
}

// A finite float32 is ±significand · 2^(exponent − 23).
__device__ int exponent_of(float x) { return max(int(__float_as_uint(x) >> 23 & 0xff), 1) - 127; }
__device__ unsigned significand_of(float x) {
    return (__float_as_uint(x) & 0x7fffffff) - (unsigned(exponent_of(x) + 126) << 23);
}

__device__ Operand unpack(unsigned code, const Format& f) {
    const int sign_place = f.exponent_bits + f.fraction_bits, sign = code >> sign_place ? -1 : 1;
    const unsigned magnitude = code & ((1u << sign_place) - 1) & (~0u << f.ignored_bits);
    if (magnitude == 0) return {0, IS_ZERO};
    if (magnitude > f.largest_code) return {sign, magnitude == f.infinity_code ? IS_INFINITE : IS_NAN};
    const int above_least = max(int(magnitude >> f.fraction_bits), 1) - 1;
    const int significand = (magnitude - (above_least << f.fraction_bits)) >> f.ignored_bits;
    return {sign * (significand << (POINT - f.fraction_bits + f.ignored_bits)), f.min_exponent + above_least};
}

// Returns whether this thread met an infinity or a NaN. Beyond the matrix there are zeros.
__device__ bool fill_slab(Slab& slab, const Matrix& x, const Format& f, int first_row, int rows, int k0, int k) {
    const int along = threadIdx.x % SLAB;
    bool special = false;
#pragma unroll 4
    for (int r = threadIdx.x / SLAB; r < TILE; r += THREADS / SLAB) {
        const int row = first_row + r, column = k0 + along;
        const unsigned code = row >= rows || column >= k ? 0
                              : f.bytes == 1             ? x.at<unsigned char>(row, column)
                              : f.bytes == 2             ? x.at<unsigned short>(row, column)
                                                         : x.at<unsigned>(row, column);
        const Operand operand = unpack(code, f);
        slab.significands[along][r / OWN].of[r % OWN] = operand.significand;
        slab.exponents[along][r / OWN].of[r % OWN] = operand.exponent;
        special |= operand.exponent < IS_ZERO;
    }
    return special;
}

// 0, ±1, ±∞ or NaN: all that decides whether a sum is finite, and if not, what it is.
__device__ float kind_of(const Slab& slab, int k, int group, int i) {
    const int exponent = slab.exponents[k][group].of[i];
    const float sign = sign_of(slab.significands[k][group].of[i]);
    if (exponent == IS_NAN) return __uint_as_float(NAN_BITS);
    return exponent == IS_ZERO ? 0.f : exponent == IS_INFINITE ? sign * __uint_as_float(INFINITY_BITS) : sign;
}

// units · 2^unit_exponent as the accumulator holds it.
__device__ float to_accumulator(long long units, int unit_exponent, const Core& core) {
    const unsigned long long magnitude = units < 0 ? -units : units;
    const int exponent = max(63 - __clzll(magnitude) + unit_exponent, core.min_exponent);
    const int extra_bits = exponent - core.kept_bits - unit_exponent;
    const unsigned kept = extra_bits <= 0   ? magnitude << -extra_bits
                          : core.to_nearest ? nearest(magnitude, extra_bits)
                                            : magnitude >> extra_bits;
    if (kept == 0) return 0.f;
    const bool overflows = exponent + int(kept >> (core.kept_bits + 1)) > core.max_exponent;
    const float value = overflows ? __uint_as_float(INFINITY_BITS)  // or else both products are exact
                                  : float(kept) * power_of_two(-core.kept_bits) * power_of_two(exponent);
    return units < 0 ? -value : value;
}

__device__ void add_specials(float (&c)[OWN][OWN], const Slab& a, const Slab& b, Place place, int k0, int k1) {
#pragma unroll 1
    for (int k = k0; k < k1; ++k) FOR_OWN(i, j) {
        const float product = kind_of(a, k, place.row_group, i) * kind_of(b, k, place.column_group, j);
        if (!is_finite(product)) c[i][j] += product;
    }
}

// One step over k0 to k1 of the slabs. A c that is not finite stays.
__device__ void step(
    float (&c)[OWN][OWN], const Slab& a, const Slab& b, Place place, int k0, int k1, const Core& core
) {
    int top[OWN][OWN];  // no floor lies above the least exponent of its accumulator
    FOR_OWN(i, j) top[i][j] = c[i][j] == 0 ? core.floor_exponent : max(exponent_of(c[i][j]), core.min_exponent);
#pragma unroll 4
    for (int k = k0; k < k1; ++k) {
        const Own x = a.exponents[k][place.row_group], y = b.exponents[k][place.column_group];
        FOR_OWN(i, j) top[i][j] = max(top[i][j], x.of[i] + y.of[j]);
    }

    // A term with 2·POINT fraction bits and the exponent e is cut by dropping `cut − e` bits.
    int cut[OWN][OWN];
    long long units[OWN][OWN];
    FOR_OWN(i, j) {
        cut[i][j] = top[i][j] + 2 * POINT - core.aligned_bits;
        const unsigned own = significand_of(c[i][j]) << (2 * POINT - 23);
        const int term = shifted_down(own, cut[i][j] - exponent_of(c[i][j]));
        units[i][j] = c[i][j] < 0 ? -term : term;
    }
    for (int first = k0; first < k1; first += 16) {
        int run[OWN][OWN] = {};  // sixteen terms below 2^27
#pragma unroll 4
        for (int k = first; k < min(first + 16, k1); ++k) {
            const Own x = a.significands[k][place.row_group], y = b.significands[k][place.column_group];
            const Own ex = a.exponents[k][place.row_group], ey = b.exponents[k][place.column_group];
            FOR_OWN(i, j) {
                const unsigned product = unsigned(abs(x.of[i])) * unsigned(abs(y.of[j]));
                const int term = shifted_down(product, cut[i][j] - ex.of[i] - ey.of[j]);
                run[i][j] += sign_of(x.of[i]) * sign_of(y.of[j]) * term;
            }
        }
        FOR_OWN(i, j) units[i][j] += run[i][j];
    }
    FOR_OWN(i, j) {
        const float sum = to_accumulator(units[i][j], cut[i][j] - 2 * POINT, core);
        c[i][j] = is_finite(c[i][j]) ? sum : with_one_nan(c[i][j]);
    }
}

// out = c + a·bᵀ as an unbroken run of steps. A c with no data is zero.
extern "C" __global__ void __launch_bounds__(THREADS, 2) chain(
    Matrix out, Matrix a, Matrix b, int m, int n, int k, Matrix c, Format a_format, Format b_format, Core core
) {
    __shared__ Slab of_a, of_b;
    const Place place(n);
    float sums[OWN][OWN] = {};
    FOR_OWN(i, j) if (c.data && place.row(i) < m && place.column(j) < n) {
        sums[i][j] = c.at<float>(place.row(i), place.column(j));
    }
    for (int k0 = 0; k0 < k; k0 += SLAB) {
        const bool in_a = fill_slab(of_a, a, a_format, place.first_row, m, k0, k);
        const bool in_b = fill_slab(of_b, b, b_format, place.first_column, n, k0, k);
        const bool any_special = __syncthreads_or(in_a || in_b);
        for (int first = 0; first < min(SLAB, k - k0); first += core.products) {
            if (any_special) add_specials(sums, of_a, of_b, place, first, first + core.products);
            step(sums, of_a, of_b, place, first, first + core.products, core);
        }
        __syncthreads();
    }
    FOR_OWN(i, j) if (place.row(i) < m && place.column(j) < n) {
        out.at<float>(place.row(i), place.column(j)) = sums[i][j];
    }
}

// The int32 sums of an int8 a·bᵀ.
extern "C" __global__ void __launch_bounds__(THREADS) exact_sums(
    Matrix out, Matrix a, Matrix b, int m, int n, int k
) {
    __shared__ Own of_a[SLAB][TILE / OWN + 1], of_b[SLAB][TILE / OWN + 1];
    const Place place(n);
    int sums[OWN][OWN] = {};
    for (int k0 = 0; k0 < k; k0 += SLAB) {
        const int along = threadIdx.x % SLAB, at = k0 + along;
        for (int r = threadIdx.x / SLAB; r < TILE; r += THREADS / SLAB) {
            const int row = place.first_row + r, column = place.first_column + r;
            of_a[along][r / OWN].of[r % OWN] = row < m && at < k ? a.at<signed char>(row, at) : 0;
            of_b[along][r / OWN].of[r % OWN] = column < n && at < k ? b.at<signed char>(column, at) : 0;
        }
        __syncthreads();
#pragma unroll 8
        for (int t = 0; t < SLAB; ++t) {
            const Own x = of_a[t][place.row_group], y = of_b[t][place.column_group];
            FOR_OWN(i, j) sums[i][j] += x.of[i] * y.of[j];
        }
        __syncthreads();
    }
    FOR_OWN(i, j) if (place.row(i) < m && place.column(j) < n) {
        out.at<int>(place.row(i), place.column(j)) = sums[i][j];
    }
}

// A matrix of float32, or one value where it has no data.
struct Floats {
    Matrix matrix;
    float value;

    __device__ float at(int row, int column) const {
        return matrix.data ? matrix.at<float>(row, column) : value;
    }
};

// The flush is spelled out, so that it is the measured one on any GPU.
__device__ float flushed_fma(float x, float y, float z) {
    const float normal = power_of_two(-126);
    const auto flushed = [&](float v) { return fabsf(v) < normal ? copysignf(0.f, v) : v; };
    x = flushed(x), y = flushed(y), z = flushed(z);
    // Twice the result is normal near the threshold, and so is rounded to 24 bits.
    const float result = fmaf(x, y, z), twice = fmaf(2 * x, y, 2 * z);
    return fabsf(twice) < 2 * normal ? copysignf(0.f, result) : result;
}

extern "C" __global__ void multiply_add(Matrix out, int m, int n, Floats a, Floats b, Floats c, int ftz) {
    const unsigned at = blockIdx.x * THREADS + threadIdx.x, row = at / n, column = at % n;
    if (row >= m) return;
    const float x = a.at(row, column), y = b.at(row, column), z = c.at(row, column);
    out.at<float>(row, column) = with_one_nan(ftz ? flushed_fma(x, y, z) : fmaf(x, y, z));
}

// Float32 to the nearest value of a format of one or two bytes. Beyond its range the code is `overflow_code`.
extern "C" __global__ void round_to(Matrix out, int m, int n, Matrix in, Format f, unsigned overflow_code) {
    const unsigned at = blockIdx.x * THREADS + threadIdx.x, row = at / n, column = at % n;
    if (row >= m) return;
    const float x = in.at<float>(row, column);
    const int exponent = max(exponent_of(x), f.min_exponent);
    const int extra_bits = min(23 - f.fraction_bits + exponent - exponent_of(x), 32);
    // A carry runs on into the exponent field.
    unsigned code = ((exponent - f.min_exponent) << f.fraction_bits) + nearest(significand_of(x), extra_bits);
    if (code > f.largest_code) code = overflow_code;
    code = x != x ? f.nan_code : code | __float_as_uint(x) >> 31 << (f.exponent_bits + f.fraction_bits);
    if (f.bytes == 1) {
        out.at<unsigned char>(row, column) = code;
    } else {
        out.at<unsigned short>(row, column) = code;
    }
}
