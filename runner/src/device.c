/* The loader, the logical device, and submitting work. */
#include <dlfcn.h>

#include "gpu.h"

bool pm_check(gpu *g, VkResult result, const char *action, pumice_error *error)
{
    if (result >= VK_SUCCESS)
        return true;
    g->lost |= result == VK_ERROR_DEVICE_LOST;
    const char *advice = "Update the GPU's driver, or choose another device.";
    if (result == VK_ERROR_DEVICE_LOST)
        advice = "The device was lost. Most often the driver's watchdog has reset a GPU that was busy for too long. "
                 "Set PUMICE_SPLIT=8 (or more) to make each submission that many times shorter, free the program and "
                 "load it "
                 "again. Or raise the watchdog's limit: TdrDelay in the Windows registry, amdgpu.lockup_timeout on "
                 "Linux's command line, or preempt_timeout_ms (i915) or job_timeout_ms (xe) under /sys/class/drm.";
    else if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY)
        advice = "Memory ran out: use smaller inputs, or compile for fp16 or with quantized weights.";
    return FAIL(error, PUMICE_DEVICE_ERROR, "Vulkan could not %s (error %d). %s", action, (int)result, advice);
}

static bool open_loader(gpu *g, pumice_error *error)
{
    static const char *const NAMES[] = {
#ifdef __APPLE__
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
#else
        "libvulkan.so.1",
        "libvulkan.so",
#endif
    };
    /* Drivers leave threads and exit handlers behind, so the library stays once it is open. */
    const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
    const char *chosen = getenv("PUMICE_VULKAN_LOADER");
    for (size_t i = 0; !g->library && i < COUNT(NAMES); i++)
        g->library = dlopen(chosen && *chosen ? chosen : NAMES[i], flags);
    void *entry = g->library ? dlsym(g->library, "vkGetInstanceProcAddr") : NULL;
    memcpy(&g->address_of, &entry, sizeof entry);
    return entry || FAIL(error, PUMICE_DEVICE_ERROR,
                         "There is no Vulkan loader. Install it and a driver, as with "
                         "`apt install libvulkan1 mesa-vulkan-drivers`.");
}

bool pm_start_vulkan(gpu *g, pumice_error *error)
{
    TRY(open_loader(g, error));
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)g->address_of(NULL, "vkCreateInstance");
    const char *portability = "VK_KHR_portability_enumeration"; /* Without it the loader hides MoltenVK. */
    VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Pumice", .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .flags = 1, /* VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR */
        .pApplicationInfo = &application,
        .enabledExtensionCount = 1,
        .ppEnabledExtensionNames = &portability,
    };
    VkInstance instance = VK_NULL_HANDLE;
    VkResult result = create ? create(&info, NULL, &instance) : VK_ERROR_INCOMPATIBLE_DRIVER;
    if (result == VK_ERROR_EXTENSION_NOT_PRESENT) {
        info.flags = info.enabledExtensionCount = 0;
        result = create(&info, NULL, &instance);
    }
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return FAIL(error, PUMICE_DEVICE_ERROR, "There is no driver for Vulkan 1.1 or newer. Install the GPU's.");
    TRY(pm_check(g, result, "start", error));
    g->instance = instance;
#define FIND(name)                                                      \
    if (!(g->name = (PFN_vk##name)g->address_of(instance, "vk" #name))) \
        return FAIL(error, PUMICE_DEVICE_ERROR, "The Vulkan loader has no %s. Update it.", "vk" #name);
    VULKAN_FUNCTIONS(FIND)
#undef FIND
    return true;
}

bool pm_open_device(gpu *g, uint32_t features, pumice_error *error)
{
    feature_chain chain;
    pm_query_features(g, features, &chain);
    /* The rest of the core's would cost time, robust buffer access above all. */
    chain.core.features = (VkPhysicalDeviceFeatures){
        .shaderInt16 = !!(features & BIT(FEATURE_INT16)),
        .shaderInt64 = !!(features & BIT(FEATURE_INT64)),
        .shaderFloat64 = !!(features & BIT(FEATURE_FLOAT64)),
    };
    chain.addresses.bufferDeviceAddressCaptureReplay = chain.addresses.bufferDeviceAddressMultiDevice = VK_FALSE;
    chain.matrix.parts[1] = VK_FALSE; /* Robust access again. */
    g->addresses = chain.addresses.bufferDeviceAddress;
    VkDeviceQueueCreateInfo queue = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
        .queueFamilyIndex = g->queue_family,
        .queueCount = 1,
        .pQueuePriorities = &(float){1},
    };
    VkDeviceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = &chain.core,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &queue,
        .enabledExtensionCount = chain.extension_count,
        .ppEnabledExtensionNames = chain.extensions,
    };
    CREATE(g, g->device, g->CreateDevice(g->adapter, &info, NULL, &g->device), "open the device", error);
    g->GetDeviceQueue(g->device, g->queue_family, 0, &g->queue);
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    CREATE(g, g->fence, g->CreateFence(g->device, &fence, NULL, &g->fence), "create a fence", error);
    return pm_new_commands(g, &g->transfer_pool, &g->transfers, error);
}

void pm_close_device(gpu *g)
{
    if (g->device) {
        g->DestroyCommandPool(g->device, g->transfer_pool, NULL);
        g->DestroyFence(g->device, g->fence, NULL);
        g->DestroyDevice(g->device, NULL);
    }
    if (g->DestroyInstance)
        g->DestroyInstance(g->instance, NULL);
    if (g->library)
        dlclose(g->library);
}

bool pm_new_commands(gpu *g, VkCommandPool *from, VkCommandBuffer *commands, pumice_error *error)
{
    if (!*from) {
        VkCommandPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .queueFamilyIndex = g->queue_family};
        CREATE(g, *from, g->CreateCommandPool(g->device, &info, NULL, from), "create a command pool", error);
    }
    VkCommandBufferAllocateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = *from, .commandBufferCount = 1};
    return pm_check(g, g->AllocateCommandBuffers(g->device, &info, commands), "allocate a command buffer", error);
}

bool pm_begin(gpu *g, VkCommandBuffer commands, pumice_error *error)
{
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    return pm_check(g, g->BeginCommandBuffer(commands, &info), "record commands", error);
}

bool pm_submit(gpu *g, const VkCommandBuffer *pieces, size_t count, pumice_error *error)
{
    VkResult result = g->ResetFences(g->device, 1, &g->fence);
    for (size_t i = 0; i < count && result == VK_SUCCESS; i++) {
        VkSubmitInfo info = {
            .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &pieces[i]};
        result = g->QueueSubmit(g->queue, 1, &info, i + 1 == count ? g->fence : VK_NULL_HANDLE);
    }
    if (result == VK_SUCCESS)
        while ((result = g->WaitForFences(g->device, 1, &g->fence, VK_TRUE, UINT64_MAX)) == VK_TIMEOUT)
            ;
    if (result < VK_SUCCESS)
        g->QueueWaitIdle(g->queue);
    return pm_check(g, result, "run the program", error);
}

bool pm_begin_transfers(gpu *g, pumice_error *error)
{
    TRY(pm_check(g, g->ResetCommandPool(g->device, g->transfer_pool, 0), "record commands", error));
    return pm_begin(g, g->transfers, error);
}

bool pm_run_transfers(gpu *g, pumice_error *error)
{
    TRY(pm_check(g, g->EndCommandBuffer(g->transfers), "record commands", error));
    return pm_submit(g, &g->transfers, 1, error);
}

static VkAccessFlags accesses(VkPipelineStageFlags stages)
{
    return (stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                                                          : 0) |
           (stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0) |
           (stages & VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT ? VK_ACCESS_INDIRECT_COMMAND_READ_BIT : 0) |
           (stages & VK_PIPELINE_STAGE_HOST_BIT ? VK_ACCESS_HOST_READ_BIT : 0);
}

void pm_barrier(const gpu *g, VkCommandBuffer commands, VkPipelineStageFlags before, VkPipelineStageFlags after)
{
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, accesses(before), accesses(after)};
    g->CmdPipelineBarrier(commands, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}
