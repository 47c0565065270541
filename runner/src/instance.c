/* Starting Vulkan, and its errors. */
#include "gpu.h"

bool pm_check(gpu *g, VkResult result, const char *action, pumice_error *error)
{
    if (result >= VK_SUCCESS)
        return true;
    g->lost |= result == VK_ERROR_DEVICE_LOST;
    if (g->lost && g->shared)
        g->shared->lost = true;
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

bool pm_check_device(gpu *g, pumice_error *error)
{
    return pm_check(g, g->shared->lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS, "use the device", error);
}

static shared_instance *current;

static bool create_instance(gpu *g, shared_instance *out, pumice_error *error)
{
    if (!(out->address_of = (PFN_vkGetInstanceProcAddr)pm_open_loader()))
        return FAIL(error, PUMICE_DEVICE_ERROR, "There is no Vulkan loader. %s", pm_loader_advice);
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)out->address_of(NULL, "vkCreateInstance");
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
    VkResult result = create ? create(&info, NULL, &out->instance) : VK_ERROR_INCOMPATIBLE_DRIVER;
    if (result == VK_ERROR_EXTENSION_NOT_PRESENT) {
        info.flags = info.enabledExtensionCount = 0;
        result = create(&info, NULL, &out->instance);
    }
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return FAIL(error, PUMICE_DEVICE_ERROR, "There is no driver for Vulkan 1.1 or newer. Install the GPU's.");
    return pm_check(g, result, "start", error);
}

static bool join_instance(gpu *g, pumice_error *error)
{
    if (!current || current->process != pm_process_id()) {
        shared_instance *fresh = calloc(1, sizeof *fresh);
        if (!(fresh ? create_instance(g, fresh, error) : OUT_OF_MEMORY(error))) {
            free(fresh);
            return false;
        }
        fresh->process = pm_process_id();
        current = fresh;
    }
    (g->vulkan = current)->users++;
    g->address_of = current->address_of;
    g->instance = current->instance;
    return true;
}

bool pm_start_vulkan(gpu *g, pumice_error *error)
{
    pm_lock();
    bool joined = join_instance(g, error);
    pm_unlock();
    TRY(joined);
#define FIND(name)                                                         \
    if (!(g->name = (PFN_vk##name)g->address_of(g->instance, "vk" #name))) \
        return FAIL(error, PUMICE_DEVICE_ERROR, "The Vulkan loader has no %s. Update it.", "vk" #name);
    VULKAN_FUNCTIONS(FIND)
#undef FIND
    return true;
}

void pm_stop_vulkan(gpu *g)
{
    pm_lock();
    if (g->vulkan && !--g->vulkan->users) {
        if (g->DestroyInstance)
            g->DestroyInstance(g->instance, NULL);
        current = current == g->vulkan ? NULL : current;
        free(g->vulkan);
    }
    pm_unlock();
}
