// How the stand-in's functions start the driver and report their results.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

// Starts the driver, and gives the thread device 0's context if it has none.
CUresult bind_context();

// Leaves a failure in the thread's last-error slot. The driver's numbers are also the runtime's.
cudaError_t finish(int status);

// Fails with a message that names `what`, on standard error and in cudaGetErrorString.
extern "C" cudaError_t stand_in_lacks(const char* what);

// Returns from the enclosing function if `call` fails.
#define TRY(call) \
  if (const int failure = (call)) return finish(failure)

// The result of a driver's call that needs a context.
#define IN_CONTEXT(call) finish(bind_context() ?: CUresult(call))
