// What the parts of the simulated runtime share.
//
// CUDA's prototypes are left out on purpose. Under the C calling convention a function may ignore
// trailing arguments, so each one here declares only those that it reads.
#pragma once
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Python reads and sets these: see site/simulated/library.py.
extern int simgpu_values;
extern double simgpu_kernel_us;
extern long simgpu_launches;

// Above zero while Python runs an operation whose result it will compute itself.
extern __thread int computed_in_python;

extern pthread_mutex_t lock;
#define LOCKED(...) do { pthread_mutex_lock(&lock); __VA_ARGS__; pthread_mutex_unlock(&lock); } while (0)

// streams.c
int enqueue(void *stream, double us);
int is_capturing(void *stream);
int any_capture(void);
int spoil_capture(int error);
void drain(void *stream);
double done_at(void *stream);
void hold_until(void *stream, double time);
int cudaStreamSynchronize(void *stream);

// kernels.c
int launch(void *stream, double us);

// memory.c
void forget_uploads(void);
size_t device_bytes(void);

// device.c
extern __thread int current_device;
double setting(const char *name, double unset);
int simgpu_not_simulated(const char *what);
