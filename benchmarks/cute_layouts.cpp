// Prints layouts as CuTe does, each with its values, for cute_layouts.py. It runs on the host.
#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>
#include <cute/atom/mma_traits_sm89.hpp>

using namespace cute;

template <class Function> void values(int count, Function at) {
  printf("\t");
  for (int i = 0; i < count; ++i) printf("%d ", int(at(i)));
  printf("\n");
}

template <class L> void plain(L layout) {
  printf("layout\t"), print(layout), values(size(layout), layout);
}

alignas(1024) char room[1 << 17];

// A layout that is made for a pointer, and a tensor of it: the values are the distances of its elements.
template <class T, class L> void on_pointer(L layout, int start) {
  T* first = reinterpret_cast<T*>(room);
  auto aligned = make_tensor(make_smem_ptr(first), layout), moved = make_tensor(make_smem_ptr(first + start), layout);
  printf("layout\t"), print(layout), values(size(layout), [&](int i) { return &aligned(i) - first; });
  printf("layout\t"), print(moved), values(size(layout), [&](int i) { return &moved(i) - first; });
}

template <class L> void fragment(const char* name, const char* operand, int rows, int columns, L layout) {
  printf("%s.%s %d %d\t", name, operand, rows, columns), print(layout), values(size(layout), layout);
}

template <class Operation, bool has_a = true> void atom(const char* name, bool has_b = true) {
  using Traits = MMA_Traits<Operation>;
  auto [m, n, k] = typename Traits::Shape_MNK{};
  if constexpr (has_a) fragment(name, "a", m, k, typename Traits::ALayout{});
  if (has_b) fragment(name, "b", n, k, typename Traits::BLayout{});
  fragment(name, "c", m, n, typename Traits::CLayout{});
}

int main() {
  auto swizzled = composition(Swizzle<3, 3, 3>{}, Layout<Shape<_8, _64>, Stride<_64, _1>>{});
  plain(Layout<_8, _2>{});
  plain(Layout<Shape<_8>>{});
  plain(make_layout(make_shape(5, make_shape(_2{}, 3)), make_stride(_3{}, make_stride(20, _1{}))));
  plain(swizzled);
  plain(tile_to_shape(swizzled, Shape<_16, _128, _2>{}));
  plain(composition(Swizzle<2, 0, -3>{}, 5, Layout<Shape<_8, _8>>{}));
  on_pointer<half_t>(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<_16, _128>{}), 64);
  on_pointer<half_t>(tile_to_shape(GMMA::Layout_MN_SW64_Atom<half_t>{}, Shape<_64, _16, _2>{}), 128);
  on_pointer<float>(GMMA::Layout_K_SW32_Atom<float>{}, 32);
  on_pointer<int8_t>(GMMA::Layout_K_INTER_Atom<int8_t>{}, 0);

  atom<SM70_8x8x4_F16F16F16F16_TN>("mma.m8n8k4.row.col.f16.f16.f16.f16");
  atom<SM70_8x8x4_F32F16F16F32_TN>("mma.m8n8k4.row.col.f32.f16.f16.f32");
  atom<SM70_8x8x4_F32F16F16F32_NT>("mma.m8n8k4.col.row.f32.f16.f16.f32");
  atom<SM70_8x8x4_F32F16F16F32_NN>("mma.m8n8k4.col.col.f32.f16.f16.f32");
  atom<SM70_8x8x4_F32F16F16F32_TT>("mma.m8n8k4.row.row.f32.f16.f16.f32");
  atom<SM80_8x8x4_F64F64F64F64_TN>("mma.m8n8k4.f64");
  atom<SM80_8x8x16_S32S8S8S32_TN>("mma.m8n8k16.s8");
  atom<SM80_8x8x32_S32S4S4S32_TN>("mma.m8n8k32.s4");
  atom<SM80_8x8x128_S32U1U1S32_TN_XORPOPC>("mma.m8n8k128.b1");
  atom<SM80_16x8x4_F32TF32TF32F32_TN>("mma.m16n8k4.tf32");
  atom<SM90_16x8x4_F64F64F64F64_TN>("mma.m16n8k4.f64");
  atom<SM80_16x8x8_F32F16F16F32_TN>("mma.m16n8k8.f16");
  atom<SM80_16x8x8_F32TF32TF32F32_TN>("mma.m16n8k8.tf32");
  atom<SM90_16x8x8_F64F64F64F64_TN>("mma.m16n8k8.f64");
  atom<SM80_16x8x16_F32BF16BF16F32_TN>("mma.m16n8k16.bf16");
  atom<SM80_16x8x16_S32S8S8S32_TN>("mma.m16n8k16.s8");
  atom<SM90_16x8x16_F64F64F64F64_TN>("mma.m16n8k16.f64");
  atom<SM80_16x8x32_S32S8S8S32_TN>("mma.m16n8k32.s8");
  atom<SM89_16x8x32_F32E4M3E4M3F32_TN>("mma.m16n8k32.e4m3");
  atom<SM120_16x8x32_TN<float_e2m1_t, float_e3m2_t, float>>("mma.m16n8k32.f32.e2m1.e3m2.f32");
  atom<SM80_16x8x32_S32S4S4S32_TN>("mma.m16n8k32.s4");
  atom<SM80_16x8x64_S32S4S4S32_TN>("mma.m16n8k64.s4");
  atom<SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>>("mma.m16n8k64.e2m1");
  atom<SM80_16x8x128_S32U1U1S32_TN_XORPOPC, false>("mma.m16n8k128.b1");  // CUTLASS 4.2 cannot evaluate its A
  atom<SM80_16x8x256_S32U1U1S32_TN_XORPOPC>("mma.m16n8k256.b1");
  atom<SM90_64x8x8_F32TF32TF32_RS_TN<>>("wgmma.m64n8k8.tf32", false);
  atom<SM90_64x96x16_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>("wgmma.m64n96k16.f32.f16.f16", false);
  atom<SM90_64x16x16_F16F16F16_RS<GMMA::Major::K, GMMA::Major::K>>("wgmma.m64n16k16.f16.f16.f16", false);
  atom<SM90_64x256x32_F32E4M3E4M3_RS_TN<>>("wgmma.m64n256k32.e4m3", false);
  atom<SM90_64x32x32_S32S8S8_RS_TN>("wgmma.m64n32k32.s8", false);
}
