#include "origin/remote/profile.h"

#include <errno.h>
#include <pwd.h>
#include <string.h>

#include "origin/remote/aws_file.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A profile's settings in each file. */
struct halves {
    const struct profile_place *place;
    json_t *config, *credentials;
};

static const char *filled(const char *value)
{
    return value && *value ? value : NULL;
}

static const char *variable(const char *name)
{
    return filled(getenv(name));
}

static char *copy(const char *text)
{
    return text ? must(strdup(text)) : NULL;
}

/* The daemon leaves its working directory, and reads these files again later. */
static char *absolute(const char *path, const char *home)
{
    auto_free char *here = getcwd(NULL, 0);

    if (!strncmp(path, "~/", 2))
        return text_format("%s%s", home, path + 1);
    return *path == '/' || !here ? copy(path) : text_format("%s/%s", here, path);
}

static int locate_file(const char *name, const char *usual, const char *home,
                       const char *mountpoint, char **path, struct why *why)
{
    *path = absolute(variable(name) ?: usual, home);
    bool exists = !access(*path, F_OK);

    if (!exists && variable(name))
        log_warning("%s names %s, which is not there", name, *path);
    /* The daemon must never wait for itself. Keys in the environment are never read again. */
    auto_free char *real = realpath(*path, NULL);
    if (!mountpoint || variable("AWS_ACCESS_KEY_ID") ||
        !(path_within(*path + 1, mountpoint + 1) ||
          (real && path_within(real + 1, mountpoint + 1))))
        return 0;
    if (exists)
        return why_set(why, -EDEADLK, "%s lies in the mount point; put it elsewhere, and set %s",
                       *path, name);
    free(*path);
    *path = copy("/dev/null");
    return 0;
}

int profile_locate(const struct origin_options *options, struct profile_place *place,
                   struct why *why)
{
    const char *name = variable("AWS_PROFILE") ?: variable("AWS_DEFAULT_PROFILE");
    const char *home = options->other_user ? NULL : variable("HOME");
    const struct passwd *account = home ? NULL : getpwuid(geteuid());

    place->home = copy(home ?: account ? account->pw_dir : "/");
    place->name = copy(name ?: "default");
    place->chosen = name;
    return locate_file("AWS_CONFIG_FILE", "~/.aws/config", place->home, options->mountpoint,
                       &place->config, why)
               ?: locate_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", place->home,
                              options->mountpoint, &place->credentials, why);
}

void profile_place_clear(struct profile_place *place)
{
    free(place->home);
    free(place->name);
    free(place->config);
    free(place->credentials);
}

static const char *value_in(const json_t *section, const char *key)
{
    return filled(json_string_value(json_object_get(section, key)));
}

static const char *setting(const struct halves *halves, const char *key)
{
    return value_in(halves->credentials, key) ?: value_in(halves->config, key);
}

/* Python's configparser gives every section what [DEFAULT] has. */
static json_t *section_of(const json_t *file, const char *kind, const char *name)
{
    auto_free char *header = text_format("%s%s", kind, name);
    json_t *section = json_object_get(file, header)
                          ?: strcmp(name, "default") ? NULL
                                                     : json_object_get(file, name);

    json_object_update_missing(section, json_object_get(file, "DEFAULT"));
    return section;
}

static int find_endpoint(const struct halves *halves, const json_t *config, char **endpoint,
                         struct why *why)
{
    const char *ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
                             ?: setting(halves, "ignore_configured_endpoint_urls");
    const char *given = variable("AWS_ENDPOINT_URL_S3") ?: variable("AWS_ENDPOINT_URL");
    const char *name = given ? NULL : setting(halves, "services");
    const json_t *services = name ? section_of(config, "services ", name) : NULL;

    if (ignore && !strcasecmp(ignore, "true"))
        return 0;
    if (name && !services)
        return why_set(why, -EINVAL, "the AWS profile '%s' needs [services %s], which %s lacks",
                       halves->place->name, name, halves->place->config);
    given = given ?: value_in(services, "s3.endpoint_url") ?: setting(halves, "endpoint_url");
    /* The last is how awscli-plugin-endpoint has it. */
    *endpoint = copy(given ?: setting(halves, "s3.endpoint_url"));
    return 0;
}

static void take_keys(struct profile *profile, const json_t *section, const char *file)
{
    profile->id = copy(value_in(section, "aws_access_key_id"));
    profile->secret = copy(value_in(section, "aws_secret_access_key"));
    profile->token =
        copy(value_in(section, "aws_security_token") ?: value_in(section, "aws_session_token"));
    profile->file = file;
}

static bool has_keys(const json_t *section)
{
    return value_in(section, "aws_access_key_id") || value_in(section, "aws_secret_access_key");
}

static char *unsupported(const char *name, const char *method)
{
    return text_format(
        "the AWS profile '%s' gets its keys by %s, which stagefs leaves to the AWS CLI; set "
        "AWS_PROFILE to a new profile with 'credential_process = aws configure export-credentials "
        "--profile %s'",
        name, method, name);
}

/* A role would be another identity than the keys beside it. Keys beside an SSO login are the same
 * one, put there for programs such as this. */
static void find_keys(const struct halves *halves, struct profile *profile)
{
    const struct profile_place *place = halves->place;
    const char *command = setting(halves, "credential_process");

    if (variable("AWS_ACCESS_KEY_ID") || variable("AWS_SECRET_ACCESS_KEY")) {
        profile->id = copy(variable("AWS_ACCESS_KEY_ID"));
        profile->secret = copy(variable("AWS_SECRET_ACCESS_KEY"));
        profile->token = copy(variable("AWS_SESSION_TOKEN") ?: variable("AWS_SECURITY_TOKEN"));
    } else if (setting(halves, "role_arn")) {
        profile->unsupported = unsupported(place->name, "assuming a role (role_arn)");
    } else if (has_keys(halves->credentials)) {
        take_keys(profile, halves->credentials, place->credentials);
    } else if (command) {
        profile->command = copy(command);
        profile->file = value_in(halves->credentials, "credential_process") ? place->credentials
                                                                            : place->config;
    } else if (has_keys(halves->config)) {
        take_keys(profile, halves->config, place->config);
    } else if (setting(halves, "sso_session") || setting(halves, "sso_start_url")) {
        profile->unsupported = unsupported(place->name, "SSO");
    } else if (setting(halves, "login_session")) {
        profile->unsupported = unsupported(place->name, "'aws login'");
    } else if (variable("AWS_WEB_IDENTITY_TOKEN_FILE")) {
        profile->unsupported = unsupported(place->name, "a web identity");
    }
}

int profile_read(const struct profile_place *place, struct profile *profile, struct why *why)
{
    json_auto_t *config = NULL, *credentials = NULL;
    int rc = aws_file_read(place->config, &config, why)
                 ?: aws_file_read(place->credentials, &credentials, why);

    if (rc)
        return rc;
    const struct halves halves = {place, section_of(config, "profile ", place->name),
                                  section_of(credentials, "", place->name)};
    if (place->chosen && !halves.config && !halves.credentials)
        return why_set(why, -EINVAL,
                       "there is no AWS profile '%s'; write [profile %s] in %s or [%s] in %s, or "
                       "set AWS_PROFILE to another",
                       place->name, place->name, place->config, place->name, place->credentials);
    const char *region = variable("AWS_REGION") ?: variable("AWS_DEFAULT_REGION");
    const char *ca_file = variable("AWS_CA_BUNDLE") ?: setting(&halves, "ca_bundle");
    profile->region = copy(region ?: setting(&halves, "region") ?: "us-east-1");
    profile->ca_file = ca_file ? absolute(ca_file, place->home) : NULL;
    find_keys(&halves, profile);
    return find_endpoint(&halves, config, &profile->endpoint, why);
}

void profile_clear(struct profile *profile)
{
    char *texts[] = {profile->region, profile->endpoint, profile->ca_file, profile->id,
                     profile->secret, profile->token,    profile->command, profile->unsupported};

    for (size_t i = 0; i < COUNT(texts); i++)
        free(texts[i]);
    *profile = (struct profile){0};
}
