// Makes the compiler describe a kernel's parameters, so that no C++ has to be parsed.
//
// In the mangled name of cudaflow_report<decltype(cudaflow_describe(&kernel))>, each parameter has
// a number (7, then fixed-width decimal fields) followed by its type without pointer or const.
// Every name has the prefix, so that no user's macro can change it.

template <class cudaflow_T> struct cudaflow_bare { using cudaflow_type = cudaflow_T; };
template <class cudaflow_T> struct cudaflow_bare<const cudaflow_T> : cudaflow_bare<cudaflow_T> {};
template <class cudaflow_T> struct cudaflow_bare<volatile cudaflow_T> : cudaflow_bare<cudaflow_T> {};
template <class cudaflow_T>
struct cudaflow_bare<const volatile cudaflow_T> : cudaflow_bare<cudaflow_T> {};
template <class cudaflow_T, bool = __is_enum(cudaflow_T)>
struct cudaflow_plain { using cudaflow_type = cudaflow_T; };
template <class cudaflow_T>
struct cudaflow_plain<cudaflow_T, true> { using cudaflow_type = __underlying_type(cudaflow_T); };
template <class cudaflow_T, int cudaflow_F> struct cudaflow_base
    : cudaflow_plain<typename cudaflow_bare<cudaflow_T>::cudaflow_type> {
  static constexpr int cudaflow_flags = cudaflow_F;
};
template <class cudaflow_T> struct cudaflow_split : cudaflow_base<cudaflow_T, 0> {};
template <class cudaflow_T> struct cudaflow_split<cudaflow_T*> : cudaflow_base<cudaflow_T, 10> {};
template <class cudaflow_T>
struct cudaflow_split<const cudaflow_T*> : cudaflow_base<cudaflow_T, 11> {};
template <class cudaflow_T, unsigned long long cudaflow_N>
struct cudaflow_split<cudaflow_T (*)[cudaflow_N]> : cudaflow_split<cudaflow_T*> {};
template <class cudaflow_T, unsigned long long cudaflow_N>
struct cudaflow_split<const cudaflow_T (*)[cudaflow_N]> : cudaflow_split<const cudaflow_T*> {};
// A reference is passed as an address. NVRTC rejects rvalue references as kernel parameters.
template <class cudaflow_T> struct cudaflow_split<cudaflow_T&> : cudaflow_split<cudaflow_T*> {};
template <class cudaflow_T> using cudaflow_of = typename cudaflow_split<cudaflow_T>::cudaflow_type;

template <class cudaflow_T, class = bool>
struct cudaflow_size { static constexpr unsigned long long cudaflow_value = 1; };
template <> struct cudaflow_size<void> { static constexpr unsigned long long cudaflow_value = 1; };
template <class cudaflow_T> struct cudaflow_size<cudaflow_T, decltype(sizeof(cudaflow_T) > 0)> {
  static constexpr unsigned long long cudaflow_value =
      sizeof(cudaflow_T) * 1000ull + (alignof(cudaflow_T) < 256 ? alignof(cudaflow_T) : 256);
};

template <class cudaflow_T, class... cudaflow_A> struct cudaflow_first;
template <class cudaflow_T, class... cudaflow_A>
struct cudaflow_first<cudaflow_T, cudaflow_T, cudaflow_A...> {
  static constexpr int cudaflow_value = 0;
};
template <class cudaflow_T, class cudaflow_U, class... cudaflow_A>
struct cudaflow_first<cudaflow_T, cudaflow_U, cudaflow_A...> {
  static constexpr int cudaflow_value = 1 + cudaflow_first<cudaflow_T, cudaflow_A...>::cudaflow_value;
};

template <int cudaflow_N, int... cudaflow_I>
struct cudaflow_count : cudaflow_count<cudaflow_N - 1, cudaflow_N - 1, cudaflow_I...> {};
template <int... cudaflow_I> struct cudaflow_count<0, cudaflow_I...> {};

// The position keeps two like parameters distinct, since mangling would abbreviate the second.
template <int, unsigned long long, class> struct cudaflow_parameter;
template <class...> struct cudaflow_list;
template <class... cudaflow_A, int... cudaflow_I> __device__ cudaflow_list<cudaflow_parameter<
    cudaflow_I,
    7000000000000000000ull + cudaflow_size<cudaflow_of<cudaflow_A>>::cudaflow_value * 1000000
        + cudaflow_first<cudaflow_of<cudaflow_A>, cudaflow_of<cudaflow_A>...>::cudaflow_value * 100
        + cudaflow_split<cudaflow_A>::cudaflow_flags,
    cudaflow_of<cudaflow_A>>...>*
cudaflow_number(void (*)(cudaflow_A...), cudaflow_count<0, cudaflow_I...>);
template <class... cudaflow_A> __device__ auto cudaflow_describe(void (*cudaflow_f)(cudaflow_A...))
    -> decltype(cudaflow_number(cudaflow_f, cudaflow_count<sizeof...(cudaflow_A)>()));
template <class> __global__ void cudaflow_report() {}
