/* As much of NVIDIA's driver as medseg_jax/gpus.py calls, for a host with the GPUs 0 to 3. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible(void) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    return setting ? setting : "0,1,2,3";
}

int cuInit(unsigned flags) { return *visible() ? 0 : 100; }

int cuDeviceGetCount(int *count) {
    *count = (strlen(visible()) + 1) / 2;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 2 * (size_t)ordinal < strlen(visible()) ? 0 : 101;
}

int cuDeviceGetUuid_v2(char uuid[16], int device) {
    const char *host = getenv("SLURMD_NODENAME");
    memset(uuid, 0, 16);
    snprintf(uuid, 16, "%s/%c", host ? host : "node1", visible()[2 * device]);
    return 0;
}
