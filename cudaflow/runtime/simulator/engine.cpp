// Runs a grid on the calling thread. A thread that reaches a barrier keeps its fiber, and the
// next thread starts on a new one, so a kernel without barriers needs one fiber a block.
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

struct uint3 { unsigned x, y, z; };
struct Fiber { ucontext_t context; bool parked; char stack[256 << 10]; };

static Fiber fibers[1024], *running;
static ucontext_t scheduler;
static sigjmp_buf escape;
static thread_local bool in_kernel;
static struct sigaction outer[NSIG];
static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
static void (*kernel)(const char*);
static const char* arguments;
static unsigned started, threads;

static uint3 unravel(unsigned long i, uint3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(256) char cudaflow_shared[227 << 10];
unsigned long long cudaflow_slept;

void cudaflow_fault(int code) { siglongjmp(escape, code); }
void cudaGraphSetConditional(unsigned long long handle, unsigned value) { *(unsigned*)handle = value; }

const char* cudaflow_symbol(void* function, const char* otherwise) {
  Dl_info info;
  return dladdr(function, &info) && info.dli_saddr == function ? info.dli_sname : otherwise;
}

void __syncthreads() {
  uint3 own = threadIdx;
  running->parked = true;
  swapcontext(&running->context, &scheduler);
  threadIdx = own;
}

static void run_threads() {
  while (started < threads) {
    threadIdx = unravel(started++, blockDim);
    kernel(arguments);
  }
}

static void resume(Fiber& fiber) {
  fiber.parked = false;
  running = &fiber;
  swapcontext(&scheduler, &fiber.context);
}

static void run_block() {
  unsigned count = 0;
  for (started = 0; started < threads; resume(fibers[count++])) {
    ucontext_t& context = fibers[count].context;
    getcontext(&context);
    context.uc_stack = {fibers[count].stack, 0, sizeof(Fiber::stack)};
    context.uc_link = &scheduler;
    makecontext(&context, run_threads, 0);
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (unsigned i = 0; i < count; i++)
      if (fibers[i].parked) busy = true, resume(fibers[i]);
  }
}

static void on_fault(int number) {
  if (in_kernel) cudaflow_fault(number == SIGSEGV || number == SIGBUS ? 700 : 719);
  sigaction(number, &outer[number], nullptr);  // Another thread's: it strikes again on return.
}

int cudaflow_launch(void (*run)(const char*), const char* packed, uint3* sizes, unsigned long long* slept) {
  kernel = run, arguments = packed, gridDim = sizes[0], blockDim = sizes[1], cudaflow_slept = *slept;
  threads = blockDim.x * blockDim.y * blockDim.z;
  memset(cudaflow_shared, 0xFF, 4096);
  struct sigaction action = {};
  action.sa_handler = on_fault;
  for (int number : faults) sigaction(number, &action, &outer[number]);
  in_kernel = true;
  int code = sigsetjmp(escape, 1);
  for (unsigned long i = 0; !code && i < 1ul * gridDim.x * gridDim.y * gridDim.z; i++) {
    blockIdx = unravel(i, gridDim);
    run_block();
  }
  in_kernel = false;
  for (int number : faults) sigaction(number, &outer[number], nullptr);
  fflush(stdout);
  *slept = cudaflow_slept;
  return code;
}
}
