/* The device, and what is made on it. Destroying something that is zeroed or half made is safe. */
#ifndef PUMICE_GPU_H
#define PUMICE_GPU_H

#include <stdatomic.h>

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "plan.h"

/* clang-format off */
#define VULKAN_FUNCTIONS(F)                                                                                          \
    F(DestroyInstance) F(EnumeratePhysicalDevices) F(EnumerateDeviceExtensionProperties)                             \
    F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2) F(GetPhysicalDeviceFeatures2)                     \
    F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceQueueFamilyProperties)                                   \
    F(CreateDevice) F(DestroyDevice) F(GetDeviceQueue) F(QueueSubmit) F(QueueWaitIdle)                               \
    F(CreateFence) F(DestroyFence) F(ResetFences) F(WaitForFences)                                                   \
    F(AllocateMemory) F(FreeMemory) F(MapMemory)                                                                     \
    F(CreateBuffer) F(DestroyBuffer) F(GetBufferMemoryRequirements) F(BindBufferMemory)                              \
    F(CreateImage) F(DestroyImage) F(GetImageMemoryRequirements) F(BindImageMemory)                                  \
    F(CreateImageView) F(DestroyImageView) F(CreateShaderModule) F(DestroyShaderModule)                              \
    F(CreateDescriptorSetLayout) F(DestroyDescriptorSetLayout) F(CreatePipelineLayout) F(DestroyPipelineLayout)      \
    F(CreatePipelineCache) F(DestroyPipelineCache) F(GetPipelineCacheData)                                           \
    F(CreateComputePipelines) F(DestroyPipeline)                                                                     \
    F(CreateDescriptorPool) F(DestroyDescriptorPool) F(AllocateDescriptorSets) F(UpdateDescriptorSets)               \
    F(CreateCommandPool) F(DestroyCommandPool) F(ResetCommandPool) F(AllocateCommandBuffers)                         \
    F(BeginCommandBuffer) F(EndCommandBuffer) F(CmdPipelineBarrier) F(CmdCopyBuffer) F(CmdCopyBufferToImage)         \
    F(CmdBindPipeline) F(CmdBindDescriptorSets) F(CmdPushConstants) F(CmdDispatch) F(CmdDispatchIndirect)     \
    F(CmdDispatchBase) F(CmdFillBuffer) F(InvalidateMappedMemoryRanges)
/* clang-format on */

/* The matrix extensions are newer than many systems' headers, so their structures are spelt out. */
typedef struct {
    VkStructureType sType;
    void *pNext;
    VkBool32 parts[7];
} matrix_features;

/* Linked by pNext, so it must not move. It is filled in by the device, and handed back to enable all of it. */
typedef struct {
    VkPhysicalDeviceFeatures2 core;
    VkPhysicalDevice16BitStorageFeatures storage16;
    VkPhysicalDevice8BitStorageFeatures storage8;
    VkPhysicalDeviceShaderFloat16Int8Features narrow;
    VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures subgroup_types;
    VkPhysicalDeviceSubgroupSizeControlFeatures pinning;
    VkPhysicalDeviceVulkanMemoryModelFeatures memory_model;
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot;
    VkPhysicalDeviceBufferDeviceAddressFeatures addresses;
    VkPhysicalDeviceMaintenance4Features maintenance4;
    matrix_features matrix, matrix2, bfloat16;
    const char *extensions[16];
    uint32_t extension_count;
} feature_chain;

/* What everything in the process that uses one GPU shares. All but `lost` is under the lock, and so is the queue. */
typedef struct shared_device {
    VkPhysicalDevice adapter;
    VkDevice device;
    size_t users;
    atomic_bool lost;
    struct shared_device *next;
} shared_device;

typedef struct {
    PFN_vkGetInstanceProcAddr address_of;
    VkInstance instance;
    long process; /* Vulkan does not survive a fork. */
    size_t users;
    shared_device *devices;
} shared_instance;

/* One user's view of a device. */
typedef struct {
    shared_instance *vulkan;
    shared_device *shared;
    PFN_vkGetInstanceProcAddr address_of;
#define DECLARE(name) PFN_vk##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
    VkInstance instance;
    VkPhysicalDevice adapter;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    LIST(VkExtensionProperties) extensions;
    LIST(matrix_shape) matrix_shapes;
    uint32_t minor_version, queue_family, features;
    uint32_t subgroup_sizes; /* The sum of the widths that a kernel can count on. */
    uint32_t cores, most_subgroups;
    uint64_t largest_buffer;
    double piece_flops; /* The work in one submission. */
    bool unified, addresses;
    VkDevice device;
    VkQueue queue;
    VkFence fence; /* From here on, each user has its own. */
    VkCommandPool transfer_pool;
    VkCommandBuffer transfers, returns; /* Recorded anew for each use. */
    bool lost;
} gpu;

enum {
    COMPUTE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    INDIRECT = VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT,
    TRANSFER = VK_PIPELINE_STAGE_TRANSFER_BIT,
    HOST = VK_PIPELINE_STAGE_HOST_BIT,
};

/* The host only reads the last kind, and calls pm_invalidate first. */
typedef enum { DEVICE_MEMORY, HOST_MEMORY, READBACK_MEMORY } memory_kind;

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    uint64_t size;
    uint8_t *mapped; /* Always, in host memory; in device memory, where the two are one. */
    bool coherent;
} buffer;

typedef struct {
    VkImage handle;
    VkImageView view;
    VkDeviceMemory memory; /* Only of the first of those that share it. */
    uint64_t size;
    uint32_t texel, width, height;
} image;

typedef struct {
    VkDescriptorSetLayout set_layout;
    VkPipelineLayout layout;
    VkPipeline handle;
} pipeline;

/* A failed call may leave anything in the handle that it was to make. */
#define CREATE(g, handle, call, action, error)   \
    do {                                         \
        if (!pm_check(g, call, action, error)) { \
            (handle) = VK_NULL_HANDLE;           \
            return false;                        \
        }                                        \
    } while (0)

/* instance.c */
bool pm_start_vulkan(gpu *g, pumice_error *error);
void pm_stop_vulkan(gpu *g);
bool pm_check(gpu *g, VkResult result, const char *action, pumice_error *error);
bool pm_check_device(gpu *g, pumice_error *error); /* That it is not lost. */

/* adapter.c */
bool pm_choose_adapter(gpu *g, const char *selector, pool *memory, pumice_error *error);
void pm_query_features(const gpu *g, uint32_t wanted, feature_chain *chain);

/* needs.c */
const plan *pm_best_plan(const gpu *g, const bundle *files, pumice_error *error);

/* device.c */
bool pm_open_device(gpu *g, pumice_error *error);
bool pm_share_device(const gpu *from, gpu *to, pumice_error *error);
void pm_close_device(gpu *g);
bool pm_new_commands(gpu *g, VkCommandPool *commands_pool, VkCommandBuffer *commands, pumice_error *error);
bool pm_begin(gpu *g, VkCommandBuffer commands, pumice_error *error);
/* Each piece apart, and waits. `before` and `after` may be NULL, and go with the first and the last. */
bool pm_submit(gpu *g, VkCommandBuffer before, const VkCommandBuffer *pieces, size_t count, VkCommandBuffer after,
               pumice_error *error);
bool pm_reset_transfers(gpu *g, pumice_error *error);
bool pm_begin_transfers(gpu *g, pumice_error *error);
bool pm_run_transfers(gpu *g, pumice_error *error);
void pm_barrier(const gpu *g, VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after);

/* memory.c */
bool pm_create_buffer(gpu *g, uint64_t size, memory_kind kind, buffer *out, pumice_error *error);
/* Makes a buffer at least so large, and may lose what it held. */
bool pm_reserve(gpu *g, buffer *slot, uint64_t size, memory_kind kind, pumice_error *error);
void pm_destroy_buffer(gpu *g, buffer *old);
bool pm_invalidate(gpu *g, const buffer *written, pumice_error *error);
bool pm_create_images(gpu *g, image *images, size_t count, bool writable, pumice_error *error); /* Given size, texel. */
void pm_destroy_image(gpu *g, image *old);

/* transfers.c. `staging` is the caller's to destroy, and serves either writing or reading. */
void pm_copy(const gpu *g, VkCommandBuffer commands, const buffer *from, const buffer *to, uint64_t size);
bool pm_write_buffer(gpu *g, const buffer *target, uint64_t offset, const void *data, size_t size, buffer *staging,
                     pumice_error *error);
bool pm_read_buffer(gpu *g, const buffer *source, uint64_t offset, void *data, size_t size, buffer *staging,
                    pumice_error *error);
bool pm_write_block(gpu *g, const block *source, const buffer *target, buffer *staging, pumice_error *error);
bool pm_write_image(gpu *g, const blob *source, const image *target, buffer *staging, pumice_error *error);

/* pipelines.c */
extern const VkDescriptorType pm_descriptor_types[3];
bool pm_create_pipelines(gpu *g, const plan *chosen, const char *cache_path, pipeline *out, pumice_error *error);
void pm_destroy_pipeline(gpu *g, pipeline *old);

#endif
