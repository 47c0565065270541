// `gradle assembleRelease` makes build/outputs/aar/pumice-release.aar. No NDK has built this yet.
plugins {
    id("com.android.library") version "8.7.3"
}

android {
    namespace = "org.pumice"
    compileSdk = 35
    ndkVersion = "27.2.12479018"

    defaultConfig {
        minSdk = 28 // The first with Vulkan 1.1.
        consumerProguardFiles("consumer-rules.pro")
        ndk { abiFilters += listOf("arm64-v8a", "x86_64") }
        externalNativeBuild {
            cmake {
                arguments += listOf("-DANDROID_STL=none", "-DANDROID_SUPPORT_FLEXIBLE_PAGE_SIZES=ON")
                targets += "pumice_jni"
            }
        }
    }

    externalNativeBuild {
        cmake { path = file("CMakeLists.txt") }
    }
}
