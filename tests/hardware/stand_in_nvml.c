// A libnvidia-ml.so.1 with the functions that balancedp reaches. The tests fill in its tables.
#include <stdio.h>
#include <string.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL };
enum { WRONG_VERSION = 25, MOST = 8 };
typedef unsigned long long u64;

typedef struct {
  char name[96], uuid[96], address[32];
  u64 total, free, throttle, held[MOST];
  unsigned pids[MOST], processes;
  unsigned clock, max_clock, memory_clock, width, max_width, generation, max_generation,
      card_generation, partitioned;
  int parent;  // of a MIG slice, else -1
} Card;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

Card cards[MOST];
unsigned count, calls;
// A function whose name holds `failing` returns `failure`. An empty string is in every name.
char failing[96];
int failure;
static int started;

void reset(void) { count = calls = failure = started = 0; }

static int enter(const char* name) {
  ++calls;
  if (failure && strstr(name, failing)) return failure;
  return started || strstr(name, "Init") ? OK : UNINITIALIZED;
}

#define ENTER for (int code = enter(__func__); code;) return code
// As in the real library, a slice has no clocks or link of its own.
#define BOARD(function, type, field)       \
  int function(Card* card, type* out) {    \
    ENTER;                                 \
    if (card->parent >= 0) return INVALID; \
    *out = card->field;                    \
    return OK;                             \
  }

BOARD(nvmlDeviceGetCurrentClocksEventReasons, u64, throttle)
BOARD(nvmlDeviceGetCurrentClocksThrottleReasons, u64, throttle)
BOARD(nvmlDeviceGetCurrPcieLinkWidth, unsigned, width)
BOARD(nvmlDeviceGetMaxPcieLinkWidth, unsigned, max_width)
BOARD(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, generation)
BOARD(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, max_generation)
BOARD(nvmlDeviceGetGpuMaxPcieLinkGeneration, unsigned, card_generation)

int nvmlInitWithFlags(unsigned flags) {
  ENTER;
  started = 1;
  return OK;
}

int nvmlSystemGetDriverVersion(char* out, unsigned size) {
  ENTER;
  snprintf(out, size, "580.65.06");
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned* out) {
  ENTER;
  *out = 0;
  for (unsigned k = 0; k < count; ++k) *out += cards[k].parent < 0;
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** out) {
  ENTER;
  for (unsigned k = 0; k < count; ++k)
    if (cards[k].parent < 0 && !index--) return *out = cards + k, OK;
  return INVALID;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Card** out) {
  ENTER;
  for (unsigned k = 0; k < count; ++k)
    if (!strcmp(cards[k].uuid, uuid)) return *out = cards + k, OK;
  return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, Card** out) {
  ENTER;
  for (unsigned k = 0; k < count; ++k)
    if (cards[k].parent < 0 && !strcmp(cards[k].address, address)) return *out = cards + k, OK;
  return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card* card, Card** out) {
  ENTER;
  return card->parent < 0 ? INVALID : (*out = cards + card->parent, OK);
}

int nvmlDeviceGetMigMode(Card* card, unsigned* current, unsigned* pending) {
  ENTER;
  return card->partitioned ? (*current = *pending = 1, OK) : NOT_SUPPORTED;
}

int nvmlDeviceGetName(Card* card, char* out, unsigned size) {
  ENTER;
  snprintf(out, size, "%s", card->name);
  return OK;
}

int nvmlDeviceGetClockInfo(Card* card, unsigned type, unsigned* out) {
  ENTER;
  if (card->parent >= 0) return INVALID;
  *out = type == 2 ? card->memory_clock : card->clock;
  return OK;
}

int nvmlDeviceGetMaxClockInfo(Card* card, unsigned type, unsigned* out) {
  ENTER;
  if (card->parent >= 0) return INVALID;
  *out = type == 2 ? card->memory_clock : card->max_clock;
  return OK;
}

int nvmlDeviceGetMemoryInfo(Card* card, Memory* out) {
  ENTER;
  *out = (Memory){card->total, card->free, card->total - card->free};
  return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Card* card, Memory2* out) {
  ENTER;
  if (out->version != (sizeof *out | 2 << 24)) return WRONG_VERSION;
  *out = (Memory2){out->version, card->total, 0, card->free, card->total - card->free};
  return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* room, Process* out) {
  ENTER;
  const int fits = *room >= card->processes;
  *room = card->processes;
  for (unsigned k = 0; fits && k < *room; ++k) out[k] = (Process){card->pids[k], card->held[k]};
  return fits ? OK : TOO_SMALL;
}
