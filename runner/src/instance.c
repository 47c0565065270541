/* Starting Vulkan, and its errors. */
#include "gpu.h"
#include "os.h"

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
    g->library = pm_open_loader(getenv("PUMICE_VULKAN_LOADER"));
    void *entry = g->library ? pm_find_symbol(g->library, "vkGetInstanceProcAddr") : NULL;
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

void pm_stop_vulkan(gpu *g)
{
    if (g->DestroyInstance)
        g->DestroyInstance(g->instance, NULL);
    pm_close_library(g->library);
}
